"""Run train.py for several learning rates, and keep the best model.

On a server: python sweep.py
With none:   rayflow run sweep.py
"""

from rayflow import Client, dag, task


@task(cache=True)
def trial(learning_rate):
    import train

    return train.main(learning_rate=learning_rate)


@task
def best(folders):
    from digits import model

    return max(folders, key=model.accuracy)


@dag
def digits_sweep():
    best(trial.expand(learning_rate=[0.00001, 0.003]))


sweep = digits_sweep()

if __name__ == "__main__":
    print("The best model is in", Client().submit(sweep).result("best"))
