//! A limit on how many costly streams are open.

use std::{sync::Arc, time::Duration};

use futures::{Stream, StreamExt};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use tonic::Status;

use super::Items;

/// Long enough for a site that seeds many small trees at once to take its turns.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(super) struct Quota {
    what: &'static str,
    most: usize,
    free: Arc<Semaphore>,
}

pub(super) struct Turn(OwnedSemaphorePermit);

impl Quota {
    pub fn new(what: &'static str, most: usize) -> Self {
        Self { what, most, free: Arc::new(Semaphore::new(most.min(Semaphore::MAX_PERMITS))) }
    }

    pub async fn turn(&self) -> Result<Turn, Status> {
        let Self { what, most, free } = self;
        match timeout(PATIENCE, free.clone().acquire_owned()).await {
            Ok(Ok(permit)) => Ok(Turn(permit)),
            _ => Err(Status::unavailable(format!(
                "the limit of {most} {what} at once is reached; try again later"
            ))),
        }
    }
}

impl Turn {
    /// The turn lasts until the stream is dropped.
    pub fn spend_on<T>(
        self,
        items: impl Stream<Item = Result<T, Status>> + Send + 'static,
    ) -> Items<T> {
        let Self(permit) = self;
        items
            .inspect(move |_| {
                let _held = &permit;
            })
            .boxed()
    }
}
