from moetune._cli import main

main()
