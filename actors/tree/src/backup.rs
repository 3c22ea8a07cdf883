//! The backup file: a signature, then an export's description and chunks, each after its length.

use std::{io, pin::pin, sync::Arc};

use bytes::{Buf, Bytes, BytesMut};
use futures::{
    Stream, StreamExt, TryFutureExt, TryStreamExt,
    stream::{self, BoxStream},
};
use grainery_model::{Export, FormatError};

use crate::{
    ExportRequest, Replica, Result, TreeError,
    limits::MAX_MESSAGE_BYTES,
    link::Link,
    replica::Exporter,
    staging::{Area, Slot},
};

const SIGNATURE: &[u8] = b"Grainery backup\n";
const CHUNK_BYTES: usize = 2 << 20;

pub(crate) fn write(link: Arc<Link>) -> BoxStream<'static, Result<Bytes>> {
    let open = async move {
        let link = link.resolve().await?;
        let export = Replica(link.clone()).open_export(ExportRequest::default()).await?;
        let chunks = Exporter::resume(link, export.id, Bytes::new(), CHUNK_BYTES).await?;
        let items = stream::iter([Ok(export.encode())]).chain(chunks.for_backup().into_stream());
        let framed = |item: Bytes| {
            stream::iter([Ok(Bytes::copy_from_slice(&(item.len() as u32).to_le_bytes())), Ok(item)])
        };
        let signature = stream::iter([Ok(Bytes::from_static(SIGNATURE))]);
        Ok(signature.chain(items.map_ok(framed).try_flatten()))
    };
    open.try_flatten_stream().boxed()
}

/// About how large a backup will be, once `start` holds enough of its first bytes to tell.
pub fn estimate_backup_size(start: &[u8]) -> Option<u64> {
    let (length, rest) = start.strip_prefix(SIGNATURE)?.split_first_chunk()?;
    let description = rest.get(..u32::from_le_bytes(*length) as usize)?;
    Some(Export::decode(&Bytes::copy_from_slice(description)).ok()?.bytes)
}

pub(crate) async fn restore(
    link: Arc<Link>,
    file: impl Stream<Item = io::Result<Bytes>>,
) -> Result<()> {
    let mut file = File { source: pin!(file.fuse()), buffer: BytesMut::new() };
    if !file.fill(SIGNATURE.len()).await? || file.buffer.split_to(SIGNATURE.len()) != SIGNATURE {
        return Err(damaged("it does not start as a Grainery backup does"));
    }
    let mut export = Export::decode(&file.item().await?.ok_or(TreeError::Incomplete)?)?;
    let recorded = export.id;
    // Two restores of one file must not be taken for one.
    export.id.0 = link.client.random();
    let (area, id) = (Area::new(link, Slot::Restore), export.id);
    area.begin(export).await?;
    let staged = async {
        while let Some(chunk) = file.item().await? {
            area.stage(&[chunk], Some((recorded, id))).await.map_err(|error| match error {
                TreeError::OutOfOrder => damaged("a chunk is missing, repeated or out of place"),
                other => other,
            })?;
        }
        area.hand_off(id).await
    };
    let result = staged.await;
    if result.is_err() {
        // What is left is dropped by the next restore.
        let _ = area.discard(Some(id)).await;
    }
    result
}

struct File<S> {
    source: S,
    buffer: BytesMut,
}

impl<S: Stream<Item = io::Result<Bytes>> + Unpin> File<S> {
    /// Buffers at least `length` bytes, unless the file ends first.
    async fn fill(&mut self, length: usize) -> Result<bool> {
        while self.buffer.len() < length {
            match self.source.try_next().await.map_err(|error| TreeError::Io(error.to_string()))? {
                Some(bytes) => self.buffer.extend_from_slice(&bytes),
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    async fn item(&mut self) -> Result<Option<Bytes>> {
        if !self.fill(size_of::<u32>()).await? {
            return if self.buffer.is_empty() { Ok(None) } else { Err(TreeError::Incomplete) };
        }
        let length = self.buffer.get_u32_le() as usize;
        if length > MAX_MESSAGE_BYTES {
            return Err(damaged("a chunk's length is impossible"));
        }
        match self.fill(length).await? {
            true => Ok(Some(self.buffer.split_to(length).freeze())),
            false => Err(TreeError::Incomplete),
        }
    }
}

fn damaged(why: &str) -> TreeError {
    FormatError::Damaged { what: "the backup".into(), why: why.into() }.into()
}
