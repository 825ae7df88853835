//! The versions of the wire format.

use super::primitive::TextForm;

/// A wire version from 9 to 12. For a client, versions 10 to 12 are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(u8);

impl Version {
    /// The oldest supported version, which came with ActiveMQ 5.6.
    pub const MIN: Self = Self(9);
    /// The newest version, which came with ActiveMQ 5.14.
    pub const MAX: Self = Self(12);

    /// Returns the version to use with a peer that offers `offered`, unless that is too old.
    pub fn negotiate(offered: i32) -> Option<Self> {
        let version = Self(u8::try_from(offered.min(Self::MAX.number())).ok()?);
        (version >= Self::MIN).then_some(version)
    }

    /// Returns the number that `WireFormatInfo` gives for this version.
    pub fn number(self) -> i32 {
        self.0.into()
    }

    /// Returns whether this version has the fields that version 10 added, such as the text of a
    /// message id.
    #[inline]
    pub fn has_v10_fields(self) -> bool {
        self.0 >= 10
    }

    /// Returns how a client of this version decodes the strings in a primitive map. Only the Java
    /// client offers a version above 10.
    #[inline]
    pub fn map_text_form(self) -> TextForm {
        if self.0 > 10 { TextForm::Standard } else { TextForm::Modified }
    }
}
