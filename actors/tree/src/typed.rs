//! Values of a serde type.

use std::{fmt::Display, marker::PhantomData, time::Duration};

use bytes::Bytes;
use futures::{Stream, StreamExt};
use grainery_model::{KeyRange, Mode};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Result, Tree, TreeError, Write};

/// A last-writer-wins tree whose values are `T`s, stored as MessagePack with named fields.
pub struct Typed<T> {
    tree: Tree,
    values: PhantomData<fn(T) -> T>,
}

impl<T> Clone for Typed<T> {
    fn clone(&self) -> Self {
        Self { tree: self.tree.clone(), values: PhantomData }
    }
}

impl<T: Serialize + DeserializeOwned> Typed<T> {
    pub(crate) fn new(tree: Tree) -> Self {
        Self { tree, values: PhantomData }
    }

    /// The key's value.
    pub async fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<T>> {
        let value = self.tree.get(key.as_ref()).await?;
        value.map(|value| decode(key.as_ref(), &value)).transpose()
    }

    /// Stores a value.
    pub async fn put(&self, key: impl AsRef<[u8]>, value: &T) -> Result<()> {
        self.tree.write([self.to_write(key, value)?]).await
    }

    /// Stores a value that expires.
    pub async fn put_with_ttl(
        &self,
        key: impl AsRef<[u8]>,
        value: &T,
        ttl: Duration,
    ) -> Result<()> {
        self.tree.write([self.to_write(key, value)?.ttl(ttl)]).await
    }

    /// A put, for a batch or an atomic write.
    pub fn to_write(&self, key: impl AsRef<[u8]>, value: &T) -> Result<Write> {
        let value = rmp_serde::to_vec_named(value).map_err(|why| codec(key.as_ref(), why))?;
        Ok(Write::put(key, value))
    }

    /// The keys and values of a range, in key order, from one snapshot.
    pub fn scan<R: Into<KeyRange>>(
        &self,
        range: R,
    ) -> impl Stream<Item = Result<(Bytes, T)>> + Send + Unpin + use<T, R> {
        let found = self.tree.mode();
        self.tree.scan(range).map(move |entry| {
            let entry = entry?;
            let value = entry.value.bytes().filter(|_| found == Mode::Lww);
            let value = value.ok_or(TreeError::WrongMode { expected: Mode::Lww, found })?;
            decode(&entry.key, value).map(|value| (entry.key, value))
        })
    }
}

fn decode<T: DeserializeOwned>(key: &[u8], value: &[u8]) -> Result<T> {
    rmp_serde::from_slice(value).map_err(|why| codec(key, why))
}

fn codec(key: &[u8], why: impl Display) -> TreeError {
    TreeError::Codec(format!("key \"{}\": {why}", key.escape_ascii()))
}
