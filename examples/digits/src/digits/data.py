from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def split():
    """The training images, the test images, and then the labels of each."""
    images, labels = load_digits(return_X_y=True)
    return train_test_split(images / 16, labels, random_state=0)
