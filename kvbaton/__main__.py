from kvbaton.cli.main import main

main()
