
class Net:
    def __init__(self): self.weights = [1]
    def __call__(self): return self.weights[0] * SCALE
