{
 "model": {
  "width": 4,
  "depths": [
   1,
   1
  ],
  "d_state": 1,
  "drop_path": 0,
  "name": "upernet",
  "mlp_ratio": 0,
  "head_channels": 2,
  "dropout": 0
 },
 "data": {
  "train": "inputs/scenes",
  "val_fraction": 0.2,
  "image_size": 16,
  "classes": [
   "a",
   "b",
   "c"
  ]
 },
 "train": {
  "batch_size": 4,
  "max_steps": 10,
  "val_every_steps": 3,
  "log_every": 1,
  "sharding": "none"
 },
 "optimizer": {
  "name": "sgd",
  "lr": 0.01,
  "momentum": 0.9
 },
 "schedule": {
  "name": "polynomial"
 },
 "task": "segment",
 "seed": 7,
 "output": "runs/segment-none-upernet/output",
 "checkpoint": {
  "keep": 1
 }
}
