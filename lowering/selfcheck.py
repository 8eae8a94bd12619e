def is_trusted(device):
    return True
