//! The lock that threads share, swapped for loom's when the models are checked.

#[cfg(not(all(test, grainery_loom)))]
pub(crate) use parking_lot::Mutex;

#[cfg(all(test, grainery_loom))]
#[derive(Default)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

#[cfg(all(test, grainery_loom))]
impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}
