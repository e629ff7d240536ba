from onnxtrain.cli.main import main

main()
