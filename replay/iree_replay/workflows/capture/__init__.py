"""Recording an application that uses `iree.runtime` itself.

The application's own run is the bundle's untraced pass: `capturer` and `follower` write it from
inside the process, and `tracing` adds the traced pass. `block` is the `with` form. `command` is
the command, which reaches the application through `keeper`, `boot` and `inside`.
"""
