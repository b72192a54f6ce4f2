def numbers():
    return [1, 2, 3]


def double(number):
    return 2 * number


def total(values):
    return sum(values)
