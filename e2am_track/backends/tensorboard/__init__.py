"""TensorBoard: writes beside the user's event files, reads runs back, and notices a SummaryWriter."""
