//! Bad bytes. Most cases mend the checksum, so that they reach the parser behind it.

use bytes::Bytes;
use grainery_model::*;
use proptest::{prelude::*, sample::Index};

use crate::sites::*;

fn samples(History { mode, sites: [site, ..] }: &History) -> Vec<Bytes> {
    let (mode, Ledger { vector, hlc, prepared }) = (*mode, site.ledger.clone());
    let mut packer = Packer::new(mode, usize::MAX);
    site.rows.iter().for_each(|(key, row)| packer.push(key, row));
    let (id, ranges) = (ExportId(1), vec![KeyRange::prefix("a"), KeyRange::starting_at("c")]);
    let export = Export {
        id,
        mode,
        vector: vector.clone(),
        hlc,
        as_of: Hlc::ZERO,
        ranges,
        bytes: 2,
        rows: 3,
    };
    let records = Records { mode, frames: site.log.clone() };
    let chunk = Chunk {
        export: id,
        mode,
        cursor: "from".into(),
        next: "to".into(),
        prepared: prepared.into_values().flatten().collect(),
        pages: packer.finish(),
        tail: site.log.clone(),
        trailer: Some(Trailer { vector, hlc }),
    };
    assert_eq!(Export::decode(&export.encode()).as_ref(), Ok(&export));
    assert_eq!(Records::decode(&records.encode()).as_ref(), Ok(&records));
    assert_eq!(Chunk::decode(&chunk.encode()).as_ref(), Ok(&chunk));
    let pages = chunk.pages.iter().map(|page| page.bytes().clone());
    pages.chain([export.encode(), records.encode(), chunk.encode()]).collect()
}

/// Decodes the bytes as whatever they claim to be, and uses all that comes out.
fn exercise(bytes: &Bytes) -> Result<(), FormatError> {
    let use_page = |page: Page| {
        let indexed = IndexedPage::new(page.clone());
        assert_eq!(
            page.rows().filter(|(key, row)| indexed.get(key) == *row).count(),
            page.row_count()
        );
        for (key, row) in page.rows() {
            let _ = (page.mode().user_key(&key), row.counter(Millis(0)), Tally::clearing(&row));
            let _ = row.winner().map(|version| (version.hlc.time(), version.expires.time()));
        }
    };
    let use_frames = |mode, frames: Vec<Frame>| {
        for frame in frames {
            let mut site = Site::default();
            site.ledger.vector = Vector::clone(&frame.seen);
            assert_eq!(frame.records().count() as u64, frame.count);
            site.admit(mode, &frame.first(1, 100));
            site.admit(mode, &frame);
        }
    };
    match bytes.get(1) {
        Some(b'P') => Page::decode(bytes.clone()).map(use_page),
        Some(b'R') => {
            Records::decode(bytes).map(|records| use_frames(records.mode, records.frames))
        }
        Some(b'E') => Export::decode(bytes).map(|export| drop(export.stored_ranges())),
        _ => Chunk::decode(bytes).map(|chunk| {
            use_frames(chunk.mode, chunk.tail.clone());
            let mode = chunk.mode;
            chunk
                .restrict(mode, &[KeyRange::starting_at([1])], Hlc(1 << 17))
                .pages
                .into_iter()
                .for_each(use_page);
        }),
    }
}

fn reseal(sample: &[u8], version: u8, body: &[u8]) -> Bytes {
    Format { name: "", magic: [sample[0], sample[1]], version }.seal(0, |out| out.extend(body))
}

fn splices() -> impl Strategy<Value = Vec<(Index, usize, Vec<u8>)>> {
    // A count that would abort the process, if anything were allocated for it.
    let huge = Just([vec![0xff; 8], vec![0x3f]].concat());
    let bytes = prop_oneof![
        prop::collection::vec(0..4_u8, 0..3),
        prop::collection::vec(any::<u8>(), 0..3),
        huge,
        Just(vec![0xff; 8])
    ];
    let splice = (any::<Index>(), any::<bool>(), bytes);
    prop::collection::vec(
        splice.prop_map(|(at, same, new)| (at, if same { new.len() } else { 1 }, new)),
        1..4,
    )
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_flipped_bit_or_a_lost_end_is_noticed(history in histories(), at: Index, bit in 0..8_u8) {
        for sample in samples(&history) {
            let (at, mut flipped): (usize, _) = (at.index(sample.len()), sample.to_vec());
            flipped[at] ^= 1_u8 << bit;
            for bad in [flipped.into(), sample.slice(..at)] {
                prop_assert!(matches!(exercise(&bad), Err(FormatError::Damaged { .. })), "{at}");
            }
        }
    }

    #[test]
    fn nonsense_behind_a_good_checksum_is_refused_or_harmless(
        history in histories(),
        attempts in prop::collection::vec(splices(), 8),
    ) {
        for sample in samples(&history) {
            for splices in &attempts {
                let mut body = sample[3..sample.len() - 4].to_vec();
                for (at, removed, new) in splices {
                    let at = at.index(body.len() + 1);
                    body.splice(at..body.len().min(at + removed), new.iter().copied());
                }
                let outcome = exercise(&reseal(&sample, 1, &body));
                prop_assert!(!matches!(outcome, Err(FormatError::Newer { .. })), "{splices:?}");
            }
        }
    }

    #[test]
    fn a_newer_version_is_refused_as_such(history in histories()) {
        for sample in samples(&history) {
            let refusal = exercise(&reseal(&sample, 2, &sample[3..sample.len() - 4]));
            let is_named = matches!(refusal, Err(FormatError::Newer { found: 2, known: 1, .. }));
            prop_assert!(is_named, "{refusal:?}");
        }
    }
}
