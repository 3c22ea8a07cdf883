//! Frames over an established connection.

use std::{
    convert::Infallible,
    future::pending,
    io,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use bytes::{Buf, Bytes, BytesMut};
use futures::FutureExt;
use grainery_runtime::transport::MAX_FRAME_BYTES;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter},
    task::yield_now,
    time::{MissedTickBehavior, interval, sleep},
};

use super::{handshake::Stream, outbox::Outbox};

const BUFFER_BYTES: usize = 64 << 10;

/// In place of a length: no frame follows, but the sender is alive.
const HEARTBEAT: u32 = u32::MAX;
const HEARTBEAT_PERIOD: Duration = Duration::from_secs(2);

/// Counted in periods, not by the clock, so that a node that was itself frozen blames nobody.
const SILENT_PERIODS: usize = 10;

/// Carries frames both ways until the connection fails.
pub(super) async fn carry(stream: Stream, outbox: &Outbox, deliver: impl Fn(Bytes)) -> io::Error {
    let (reader, writer) = tokio::io::split(stream);
    let heard = AtomicBool::new(false);
    // The last frames of a peer that has left are still to be read after a write has failed.
    let writing = write(writer, outbox).then(|_| pending());
    let Err(error) = tokio::select! {
        biased;
        never = writing => never,
        failed = read(reader, &heard, deliver) => failed,
        failed = watch(&heard) => failed,
    };
    error
}

async fn write(writer: impl AsyncWrite + Unpin, outbox: &Outbox) -> io::Result<Infallible> {
    let mut writer = BufWriter::with_capacity(BUFFER_BYTES, writer);
    let mut heartbeats = interval(HEARTBEAT_PERIOD);
    heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            () = outbox.filled() => {
                // The other tasks that are ready to send get to share this write.
                yield_now().await;
                for frame in outbox.take() {
                    writer.write_u32(frame.len() as u32).await?;
                    writer.write_all(&frame).await?;
                }
            }
            _ = heartbeats.tick() => writer.write_u32(HEARTBEAT).await?,
        }
        writer.flush().await?;
        outbox.done();
    }
}

async fn read(
    mut reader: impl AsyncRead + Unpin,
    heard: &AtomicBool,
    deliver: impl Fn(Bytes),
) -> io::Result<Infallible> {
    let mut buffer = BytesMut::new();
    loop {
        while let Some(&length) = buffer.first_chunk() {
            match u32::from_be_bytes(length) as usize {
                length if length == HEARTBEAT as usize => buffer.advance(4),
                length if length > MAX_FRAME_BYTES => {
                    return Err(io::Error::other(format!(
                        "it announced a frame of {length} bytes"
                    )));
                }
                length if buffer.len() < 4 + length => break,
                length => {
                    buffer.advance(4);
                    deliver(buffer.split_to(length).freeze());
                    if length > BUFFER_BYTES {
                        // Otherwise an idle connection would keep the large allocation.
                        buffer = BytesMut::from(&buffer[..]);
                    }
                }
            }
        }
        // The buffer grows with what has arrived, not with what was announced.
        if buffer.capacity() - buffer.len() < BUFFER_BYTES / 8 {
            buffer.reserve(BUFFER_BYTES.max(buffer.len()));
        }
        if reader.read_buf(&mut buffer).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        heard.store(true, Relaxed);
    }
}

async fn watch(heard: &AtomicBool) -> io::Result<Infallible> {
    let mut silent = 0;
    while silent < SILENT_PERIODS {
        sleep(HEARTBEAT_PERIOD).await;
        silent = if heard.swap(false, Relaxed) { 0 } else { silent + 1 };
    }
    Err(io::ErrorKind::TimedOut.into())
}
