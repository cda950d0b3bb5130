from fred.cli.main import main

main()
