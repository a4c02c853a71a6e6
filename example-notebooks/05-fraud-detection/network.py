import keras

FEATURES = ["km_from_last_payment", "price_to_median", "used_chip", "used_pin", "online"]


def build(mean, variance):
    """It scales its own input, so that the saved model is all that serving needs."""
    return keras.Sequential(
        [
            keras.Input((len(FEATURES),)),
            keras.layers.Normalization(mean=mean, variance=variance),
            keras.layers.Dense(32, "relu"),
            keras.layers.Dense(32, "relu"),
            keras.layers.Dense(1, "sigmoid"),
        ]
    )
