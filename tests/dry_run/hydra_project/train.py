import hydra
import torch
from hydra.utils import instantiate


@hydra.main(version_base=None, config_path="conf", config_name="train")
def main(config):
    data = torch.utils.data.DataLoader(torch.ones(10_000, 1))
    callbacks = [instantiate(callback) for callback in config.callbacks.values()]
    trainer = instantiate(config.trainer, callbacks=callbacks, _convert_="all")
    trainer.fit(instantiate(config.model), data, data)


if __name__ == "__main__":
    main()
