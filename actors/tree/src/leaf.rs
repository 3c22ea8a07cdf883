//! The leaf grain: it keeps one page in memory, answers reads from it, and writes its successors.

use bytes::Bytes;
use grainery::{Context, Grain};
use grainery_model::{IndexedPage, Packer, Page, Row, Rows};
use tokio::sync::OnceCell;

use crate::{
    Result, TreeError, Trees,
    pages::{self, PageId, PageRef},
    shelf::Shelf,
    snapshot::Piece,
};

/// Its key is a [`PageId`]. The page never changes, so even a duplicate activation is harmless.
#[derive(Grain)]
#[grain(name = "tree.leaf", key = u128)]
pub(crate) struct Leaf {
    ctx: Context<Self>,
    #[inject]
    trees: Trees,
    cached: OnceCell<IndexedPage>,
}

#[grainery::methods]
impl Leaf {
    /// The key's row, which may be empty.
    #[reentrant]
    pub(crate) async fn get(&self, key: Bytes) -> Result<Row> {
        match self.cached.get() {
            Some(page) => Ok(page.get(&key)),
            None => Ok(Box::pin(self.load()).await?.get(&key)),
        }
    }

    /// The whole page.
    #[reentrant]
    pub(crate) async fn page(&self) -> Result<Page> {
        Ok(self.load().await?.page().clone())
    }

    /// Writes the pages that hold a piece of this leaf with its patches applied: none if nothing
    /// is left, or several if the leaf splits.
    #[reentrant]
    #[offload]
    pub(crate) async fn fold(
        &self,
        tree: String,
        owner: u64,
        piece: Piece,
    ) -> Result<Vec<PageRef>> {
        let (options, shelf) = (self.trees.options(&tree), Shelf { tree, store: self.ctx.store() });
        let page = match piece.page {
            Some(_) => Some(self.read(&shelf).await?),
            None => None,
        };
        let rows = Rows::new(options.mode, page, piece.patches).starting_at(&piece.range.start);
        let pages = pages::pack(options.mode, rows, piece.range.end.as_deref(), options.leaf_bytes);
        shelf.write_unlisted(owner, &pages).await
    }

    /// Writes one page that holds this leaf's rows and those of the small leaves that follow it.
    #[reentrant]
    #[offload]
    pub(crate) async fn absorb(
        &self,
        tree: String,
        owner: u64,
        others: Vec<PageId>,
    ) -> Result<Vec<PageRef>> {
        let shelf = Shelf { tree, store: self.ctx.store() };
        let own = self.read(&shelf).await?;
        let mut packer = Packer::new(own.mode(), usize::MAX);
        own.rows().pack(None, &mut packer);
        for id in others {
            let page = shelf.listed_page(id).await?;
            page.rows().pack(None, &mut packer);
        }
        shelf.write_unlisted(owner, &packer.finish()).await
    }

    /// Frees the memory of a page that has been deleted.
    #[reentrant]
    #[one_way]
    pub(crate) fn retire(&self) {
        self.ctx.deactivate();
    }

    /// The page, without caching it: it is about to be replaced.
    async fn read(&self, shelf: &Shelf) -> Result<Page> {
        let id = PageId(*self.ctx.key());
        match self.cached.get() {
            Some(cached) => Ok(cached.page().clone()),
            None => shelf.listed_page(id).await,
        }
    }

    async fn load(&self) -> Result<&IndexedPage> {
        let id = PageId(*self.ctx.key());
        let load = async {
            let row = self.ctx.store().read(&id.key()).await?.ok_or(TreeError::SnapshotExpired)?;
            let page = Page::decode(row.value).map_err(|error| error.of(id.to_string()))?;
            self.ctx.set_weight(page.bytes().len() + 8 * page.row_count());
            Ok(IndexedPage::new(page))
        };
        self.cached.get_or_try_init(|| load).await
    }
}
