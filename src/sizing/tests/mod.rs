mod machines;
mod plans;
mod prices;
mod usage;
