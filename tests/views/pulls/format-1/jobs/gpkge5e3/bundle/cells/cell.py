
import numpy, threading
net.weights[0] = 5
weights, lock, two = net.weights, threading.Lock(), numpy.full(3, 2)
def double(x): return (x * two).tolist()
