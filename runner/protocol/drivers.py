"""The drivers that `matrix.driver` can name, each with its module and class in worker/drivers/."""

DRIVERS = {
    "reference": "reference.ReferenceDriver",
    "engine": "engine.Engine",
    "engine_autograd": "engine.AutogradEngine",
    "engine_manual": "engine.Engine",
    "trainer": "trainer.TransformersTrainer",
    "accelerate": "accelerate_loop.AccelerateLoop",
    "sft": "trl_trainers.Sft",
    "dpo": "trl_trainers.Dpo",
}
ON_TRL = ("sft", "dpo")
ON_TRAINER = ("trainer", *ON_TRL)
