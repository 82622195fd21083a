from gradwire._cli import main

main()
