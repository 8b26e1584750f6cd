from tenuto.cli import main

main()
