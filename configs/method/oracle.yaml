# Plain training on data in which the shortcut is useless.
oracle: true
