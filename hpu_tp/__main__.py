from hpu_tp.cli.app import main

main()
