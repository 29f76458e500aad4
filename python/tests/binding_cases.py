"""Group and Reducer on three ranks: with NumPy's arrays, or with PyTorch's CUDA tensors.

The cases are in binding/.
"""

from ranks import main

if __name__ == "__main__":
    main(globals())
