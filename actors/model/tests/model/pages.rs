use bytes::Bytes;
use grainery_model::*;
use proptest::prelude::*;

use crate::sites::*;

/// Short keys over few bytes, so that prefixes, zeros and near misses are common.
fn keys() -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(prop::sample::select(vec![0, 1, 255]), 0..8)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn packed_rows_are_listed_and_found_as_they_were(
        held in prop::collection::btree_set(keys(), 1..60),
        others in prop::collection::vec(keys(), 10),
        page_bytes in 1..2000_usize,
    ) {
        let row = |key: &Vec<u8>| {
            let origin = Origin { site: SiteId(key.len() as u64), incarnation: 7 };
            let (mut row, value) = (Row::default(), Some(Bytes::from(key.clone())));
            row.insert(Version { origin, seq: 300, hlc: Hlc(5), expires: Millis(9), value });
            row
        };
        let mut packer = Packer::new(Mode::Lww, page_bytes);
        held.iter().for_each(|key| packer.push(key, &row(key)));
        let pages = packer.finish();
        let listed: Vec<_> = pages.iter().flat_map(Page::rows).collect();
        let expected = held.iter().map(|key| (key.clone().into(), row(key)));
        prop_assert_eq!(listed, Vec::from_iter(expected));

        for page in pages {
            prop_assert_eq!(&Page::decode(page.bytes().clone())?, &page);
            let indexed = IndexedPage::new(page.clone());
            for key in held.iter().chain(&others) {
                let span = page.first_key()..=page.last_key();
                let is_here = held.contains(key) && span.contains(&&key[..]);
                prop_assert_eq!(indexed.get(key), if is_here { row(key) } else { Row::default() });
            }
        }
    }

    #[test]
    fn members_sort_by_set_and_split_back(a in (keys(), keys()), b in (keys(), keys())) {
        let [stored_a, stored_b] = [&a, &b].map(|(set, member)| member_key(set, member));
        prop_assert_eq!(stored_a.cmp(&stored_b), a.cmp(&b));
        let set_b = Mode::OrSet.stored_range(&KeyRange::single(&b.0));
        prop_assert_eq!(set_b.contains(&stored_a), a.0 == b.0);
        prop_assert_eq!(split_member_key(&stored_a.into()), (a.0.into(), a.1.into()));
    }

    #[test]
    fn ranges_hold_the_keys_they_should(
        bounds in prop::collection::vec((keys(), keys()), 1..5),
        key in keys(),
    ) {
        let prefix = &bounds[0].0;
        prop_assert_eq!(KeyRange::prefix(prefix).contains(&key), key.starts_with(prefix));
        let ranges: Vec<_> = bounds.iter().map(|(start, end)| KeyRange::new(start, end)).collect();
        let holding = |ranges: &[KeyRange]| ranges.iter().filter(|one| one.contains(&key)).count();
        prop_assert_eq!(holding(&KeyRange::normalize(ranges.clone())), holding(&ranges).min(1));
    }
}
