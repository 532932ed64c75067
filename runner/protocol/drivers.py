"""The drivers that `matrix.driver` can name, each with its module and class in worker/drivers/."""

DRIVERS = {
    "reference": "reference.ReferenceDriver",
    "engine": "engine.Engine",
    "engine_autograd": "engine.AutogradEngine",
    "engine_manual": "engine.ManualEngine",
    "trainer": "trainer.TransformersTrainer",
    "accelerate": "accelerate_loop.AccelerateLoop",
}
