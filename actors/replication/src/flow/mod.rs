//! The decisions behind flow control, as pure types. They take the time as an argument and await
//! nothing, so a scenario can be written down and checked step by step.

mod bandwidth;
mod controller;
mod pace;
pub(crate) mod policy;
mod window;

pub use bandwidth::Bandwidth;
pub use controller::BatchController;
pub use pace::Pace;
pub use window::ShipWindow;
