"""The jobs users ask for, put together from the layers below."""
