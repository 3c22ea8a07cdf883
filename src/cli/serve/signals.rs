//! What the operating system asks of a server.

use std::io;

#[cfg(unix)]
use tokio::signal::unix::{Signal as Stream, SignalKind, signal};

pub enum Signal {
    Stop,
    #[cfg_attr(not(unix), expect(dead_code))]
    Reload,
}

/// From its creation on, a signal waits here and does not end the process.
pub struct Signals {
    #[cfg(unix)]
    streams: [Stream; 3],
}

impl Signals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self {
            #[cfg(unix)]
            streams: [
                signal(SignalKind::terminate())?,
                signal(SignalKind::interrupt())?,
                signal(SignalKind::hangup())?,
            ],
        })
    }

    #[cfg(unix)]
    pub async fn next(&mut self) -> Signal {
        let [terminate, interrupt, hangup] = &mut self.streams;
        tokio::select! {
            biased;
            _ = terminate.recv() => Signal::Stop,
            _ = interrupt.recv() => Signal::Stop,
            _ = hangup.recv() => Signal::Reload,
        }
    }

    #[cfg(not(unix))]
    pub async fn next(&mut self) -> Signal {
        _ = tokio::signal::ctrl_c().await;
        Signal::Stop
    }

    /// Waits for a request to stop.
    pub async fn stop(&mut self) {
        while !matches!(self.next().await, Signal::Stop) {}
    }
}
