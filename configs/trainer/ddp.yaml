defaults:
  - cpu
  - _self_

devices: 2
strategy: ddp_spawn # plain ddp would start a whole sweep again in each process
