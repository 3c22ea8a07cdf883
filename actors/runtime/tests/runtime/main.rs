//! The runtime's behaviour, through its public API.

extern crate grainery_runtime as grainery;

mod activation;
mod calls;
mod deactivation;
mod filters;
mod frames;
mod membership;
mod placement;
mod reentrancy;
mod reminders;
mod state;
mod streams;
mod support;
mod threads;
mod timers;

#[test]
#[ignore = "it compiles the dependencies a second time"]
fn misused_macros_say_what_is_wrong() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
