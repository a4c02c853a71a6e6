"""Updates one object in place: a tensor's elements, an object's members, or its native state."""
