from moetune._cli.app import main

main()
