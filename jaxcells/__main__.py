"""`python -m jaxcells`: train a stiff LSTM on the Japanese Vowels recordings."""

from jaxcells.demo.cli import main

if __name__ == "__main__":
    main()
