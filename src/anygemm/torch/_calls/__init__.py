"""Where a call that PyTorch must see comes in: eager, compiled or sharded."""
