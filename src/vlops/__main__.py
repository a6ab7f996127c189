from vlops.cli.main import main

main()
