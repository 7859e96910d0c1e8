from srdeploy.cli import main

main()
