# Arguments of Lightning's Trainer. Add others as in +trainer.gradient_clip_val=1.
accelerator: cpu
devices: 1
precision: 32-true
max_steps: 1500
log_every_n_steps: 50
enable_progress_bar: true
