//! Reads and replaces a message's trail: the application property that lists the bridges which the
//! message has crossed.

use ferrymq_jms::bridge::VIA_PROPERTY;

use super::sections::MapSection;
use crate::codec::{DecodeError, Item, Items, descriptor};

/// A message's sections, split at the application properties or at the place where they would be.
pub(crate) struct SplitMessage<'a> {
    before: &'a [u8],
    properties: Option<Item<'a>>,
    /// The body, which may be incomplete, and the footer.
    pub(crate) after: &'a [u8],
}

impl<'a> SplitMessage<'a> {
    #[inline]
    pub(crate) fn of(sections: &'a [u8]) -> Self {
        let mut rest = sections;
        loop {
            let before = &sections[..sections.len() - rest.len()];
            let section = Item::parse(rest).ok();
            match section.and_then(|(after, item)| Some((after, item.described().ok()?))) {
                Some((after, (descriptor::HEADER..=descriptor::PROPERTIES, _))) => rest = after,
                Some((after, (descriptor::APPLICATION_PROPERTIES, map))) => {
                    return Self { before, properties: Some(map), after };
                }
                _ => return Self { before, properties: None, after: rest },
            }
        }
    }

    /// Returns the trail, which is empty if the message has none.
    #[inline]
    pub(crate) fn trail(&self) -> Result<&'a str, DecodeError> {
        let mut entries = self.entries()?;
        while let Some((key, value)) = entries.entry()? {
            if key.text() == Ok(VIA_PROPERTY) {
                return Ok(value.text().unwrap_or_default());
            }
        }
        Ok("")
    }

    /// Appends everything before [`Self::after`], with the trail replaced by `trail`.
    #[inline]
    pub(crate) fn write_start(&self, trail: &str, out: &mut Vec<u8>) -> Result<(), DecodeError> {
        out.extend_from_slice(self.before);
        let mut section = MapSection::begin(descriptor::APPLICATION_PROPERTIES, out);
        let mut entries = self.entries()?;
        while let Some((key, value)) = entries.entry()? {
            if key.text() != Ok(VIA_PROPERTY) {
                section.entry(&key, &value);
            }
        }
        section.entry(&VIA_PROPERTY, &trail);
        section.end();
        entries.finish()
    }

    #[inline]
    fn entries(&self) -> Result<Items<'a>, DecodeError> {
        self.properties.map_or_else(|| Ok(Items::default()), Item::map)
    }
}
