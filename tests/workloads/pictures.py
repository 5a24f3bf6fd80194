"""Small image files for tests."""

import numpy as np
from PIL import Image


def cifar_file(path, count, labels=(20, 100)):
    draws = np.random.RandomState(count)
    columns = [np.arange(count)[:, None] % limit for limit in labels]
    np.hstack([*columns, draws.randint(256, size=(count, 3072))]).astype(np.uint8).tofile(path)
    return path


def class_folders(root, each=4, colours=("red", "blue")):
    for colour in colours:
        (root / colour).mkdir(parents=True)
        for number in range(each):
            Image.new("RGB", (20 + 7 * number, 30), colour).save(root / colour / f"{number}.png")
    return root
