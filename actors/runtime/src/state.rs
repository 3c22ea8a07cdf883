//! A grain's durable state.

use std::ops::{Deref, DerefMut};

use bytes::Bytes;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Context, DEFAULT_PROVIDER, Error, Grain, Result,
    call::{decode, encode},
    key::escape,
    storage::{ETag, StorageError, Store, format},
};

/// A value that is loaded before a grain's first call, and stored when the grain says so.
///
/// Each write checks that nobody else has written since. If one fails, the activation is
/// discarded, so that no later call sees a change that was not stored.
pub struct Persistent<T> {
    value: T,
    etag: Option<ETag>,
    version: u32,
    key: Bytes,
    store: Store,
}

/// Where and how a [`Persistent`] value is stored, as `#[state(...)]` gives it.
pub struct StateOptions<T> {
    /// Tells a grain's states apart. `#[derive(Grain)]` defaults to the field's name.
    pub name: &'static str,
    /// The name of the storage provider.
    pub provider: &'static str,
    /// The version that is written. A value with a higher one fails the activation.
    pub version: u32,
    /// Converts a value with a lower version. Without this, it is decoded like a current one.
    pub migrate: Option<fn(OldState) -> Result<T>>,
}

impl<T> StateOptions<T> {
    /// Version 1, on the default provider.
    pub fn named(name: &'static str) -> Self {
        Self { name, provider: DEFAULT_PROVIDER, version: 1, migrate: None }
    }
}

/// A stored value, not yet decoded, as a migration gets it.
#[derive(Serialize, Deserialize)]
pub struct OldState {
    version: u32,
    value: Bytes,
}

impl OldState {
    /// The version that it was written with.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// Reads it as the type that that version had.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T> {
        decode(&self.value).map_err(Error::MaybeRan)
    }
}

impl<T: Serialize + DeserializeOwned + Default> Persistent<T> {
    /// Reads the value, or starts from its default if none is stored.
    pub async fn load<G: Grain>(context: &Context<G>, options: StateOptions<T>) -> Result<Self> {
        let StateOptions { name, provider, version, migrate } = options;
        let key = format!("$s/{}/{}/{name}", escape(G::NAME), escape(&context.life.slot.key));
        let store = context.store_on(provider)?;
        let row = store.read(key.as_bytes()).await?;
        let what = || format!("the state `{name}` of {}", context.id());
        let stored = row.as_ref().map(|row| format::decode::<OldState>(&what(), &row.value));
        let value = match (stored.transpose()?, migrate) {
            (None, _) => T::default(),
            (Some(OldState { version: found, .. }), _) if found > version => {
                return Err(
                    StorageError::NewerFormat { what: what(), found, known: version }.into()
                );
            }
            (Some(old), Some(migrate)) if old.version < version => migrate(old)?,
            (Some(stored), _) => decode(&stored.value)
                .map_err(|fault| StorageError::Corrupt(format!("{}: {fault}", what())))?,
        };
        Ok(Self { value, etag: row.map(|row| row.etag), version, key: key.into(), store })
    }

    /// Changes the value and stores it. Returns what `change` returned.
    pub async fn update<R>(&mut self, change: impl FnOnce(&mut T) -> R) -> Result<R> {
        let result = change(&mut self.value);
        self.save().await?;
        Ok(result)
    }

    /// Stores the value, and returns once it is durable.
    pub async fn save(&mut self) -> Result<()> {
        let value = encode(&self.value).map_err(|fault| {
            self.store.discard_owner();
            Error::MaybeRan(fault)
        })?;
        let row = format::encode(&OldState { version: self.version, value })?;
        let mut batch = self.store.batch();
        batch.check(self.key.clone(), self.etag).put(self.key.clone(), row);
        self.etag = Some(self.store.commit(batch).await?);
        Ok(())
    }

    /// Removes the stored value, and goes back to the default.
    pub async fn clear(&mut self) -> Result<()> {
        let mut batch = self.store.batch();
        batch.check(self.key.clone(), self.etag).delete(self.key.clone());
        self.store.commit(batch).await?;
        (self.value, self.etag) = (T::default(), None);
        Ok(())
    }

    /// Whether a value is stored.
    pub fn exists(&self) -> bool {
        self.etag.is_some()
    }
}

impl<T> Deref for Persistent<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// A change made this way lasts only if [`save`](Persistent::save) follows.
impl<T> DerefMut for Persistent<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}
