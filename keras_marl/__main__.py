"""`python -m keras_marl` is the `keras-marl` command."""

from keras_marl.cli import main

if __name__ == "__main__":
    main(prog_name="keras-marl")
