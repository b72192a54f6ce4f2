hidden_units: 32
epochs: 60
learning_rate: 0.003
