"""Tunes a small network on handwritten digits. Optuna picks each trial from the last results, and stops poor ones.

Each trial is a child task. With `rayflow standalone` running and `pip install optuna`: `python search.py`.
"""

from concurrent.futures import FIRST_COMPLETED, wait

from rayflow import Client, dag, log_metric, task


@task(num_cpus=1)
def fit(number: int, lr: float, hidden: int, epochs: int) -> float:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split
    from sklearn.neural_network import MLPClassifier

    images, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(images / 16, labels, random_state=0)
    model = MLPClassifier([hidden], learning_rate_init=lr, batch_size=16, random_state=number)
    for epoch in range(epochs):
        model.partial_fit(train_x, train_y, classes=range(10))
        log_metric("accuracy", accuracy := model.score(test_x, test_y), step=epoch)
    return accuracy


@task(retries=3, retry_delay=0)
def search(trials: int, at_once: int, epochs: int, checkpoint) -> dict:
    import optuna

    def submit(trial):
        return fit.submit(trial.number, epochs=epochs, **trial.params)

    def save():
        checkpoint.save((study, open_trials))

    sampler, pruner = optuna.samplers.TPESampler(seed=0), optuna.pruners.MedianPruner(2, n_warmup_steps=3)
    new_study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    study, open_trials = checkpoint.load() or (new_study, [])
    # After a restart, this finds the children that are under way or have ended meanwhile, and starts none again.
    children = {submit(trial): trial for trial in open_trials}
    while children or len(study.trials) < trials:
        while len(children) < at_once and len(study.trials) < trials:
            open_trials.append(trial := study.ask())
            trial.suggest_float("lr", 1e-6, 1e-1, log=True)
            trial.suggest_int("hidden", 8, 128, log=True)
            save()  # First, so that no child exists that the study could forget.
            children[submit(trial)] = trial
        wait(children, timeout=0.5, return_when=FIRST_COMPLETED)
        for child, trial in list(children.items()):
            has_ended = child.done()
            reported = study.trials[trial.number].intermediate_values
            for epoch, accuracy in child.metrics().get("accuracy", {}).items():
                if epoch not in reported:
                    trial.report(accuracy, epoch)
            if not (has_ended or (trial.should_prune() and child.cancel())):
                continue
            if child.cancelled():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            else:
                study.tell(trial, child.result())
            open_trials.remove(children.pop(child))
            save()
    return {"accuracy": study.best_value, "params": study.best_params, "trials": len(study.trials)}


@dag
def optuna_search(trials: int = 20, at_once: int = 2, epochs: int = 80):
    search(trials, at_once, epochs)


pipeline = optuna_search()

if __name__ == "__main__":
    print(Client().submit(pipeline).result("search"))
