//! The router grain: which names stand for other trees.

use std::collections::BTreeMap;

use grainery::{Context, Grain, Persistent};

use crate::{Result, TreeError, Trees, wal::Wal};

/// There is one for each site. Callers come here only when a tree's log has told them that its
/// name is an alias, so a tree without one never pays for it.
#[derive(Grain)]
#[grain(name = "tree.router", key = ())]
pub(crate) struct Router {
    ctx: Context<Self>,
    #[inject]
    trees: Trees,
    aliases: Persistent<BTreeMap<String, String>>,
}

#[grainery::methods]
impl Router {
    /// The tree that the name stands for, if it is an alias.
    #[reentrant]
    pub(crate) fn resolve(&self, name: String) -> Option<String> {
        self.aliases.get(&name).cloned()
    }

    /// The steps are ordered so that a log never sends callers to a router that has no answer.
    pub(crate) async fn set_alias(&mut self, name: String, target: Option<String>) -> Result<()> {
        let wal = self.ctx.grain::<Wal>(&name);
        match target {
            Some(target) => {
                self.check(&name, &target)?;
                self.aliases.update(|aliases| aliases.insert(name, target)).await?;
                wal.set_aliased(true).await?;
            }
            None => {
                wal.set_aliased(false).await?;
                self.aliases.update(|aliases| aliases.remove(&name)).await?;
            }
        }
        Ok(())
    }

    fn check(&self, name: &str, target: &str) -> Result<()> {
        let (expected, found) = (self.trees.options(name).mode, self.trees.options(target).mode);
        if expected != found {
            return Err(TreeError::WrongMode { expected, found });
        }
        let is_target = self.aliases.values().any(|held| held == name);
        if name == target || is_target || self.aliases.contains_key(target) {
            let rule = "an alias cannot stand for itself or for another alias";
            return Err(TreeError::Invalid(format!(
                "{name:?} cannot stand for {target:?}: {rule}"
            )));
        }
        Ok(())
    }
}
