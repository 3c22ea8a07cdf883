//! The `grainery` command.

fn main() {}
