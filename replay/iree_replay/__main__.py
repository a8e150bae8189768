from iree_replay.cli.main import main

main()
