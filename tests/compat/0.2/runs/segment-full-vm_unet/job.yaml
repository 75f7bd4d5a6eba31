{
 "model": {
  "width": 4,
  "depths": [
   1,
   1
  ],
  "d_state": 1,
  "drop_path": 0,
  "name": "vm_unet",
  "decoder_depths": [
   1,
   1
  ]
 },
 "data": {
  "train": "inputs/scenes",
  "val_fraction": 0.2,
  "image_size": 16,
  "classes": [
   "a",
   "b",
   "c"
  ],
  "augment": "basic",
  "rotation": 20
 },
 "segment": {
  "dice_weight": 1
 },
 "train": {
  "batch_size": 4,
  "max_steps": 10,
  "val_every_steps": 3,
  "log_every": 1,
  "sharding": "full"
 },
 "optimizer": {
  "name": "sgd",
  "lr": 0.01,
  "momentum": 0.9
 },
 "task": "segment",
 "seed": 7,
 "output": "runs/segment-full-vm_unet/output",
 "checkpoint": {
  "keep": 1
 }
}
