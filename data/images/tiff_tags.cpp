#include "tiff_tags.h"

#include <algorithm>
#include <charconv>
#include <string>

namespace lockstep::data {
namespace {

constexpr uint32_t kGdalMetadata = 42112;
constexpr uint32_t kGdalNoData = 42113;

struct Tags {
  uint32_t first;
  uint32_t last = first;
};

// These are read, or else say nothing of the pixels' values. Like Pillow and GDAL, lockstep applies
// no colour profile.
constexpr auto kKnownTags = std::to_array<Tags>({
    {254, 532},      // TIFF 6.0, and its additions for faxes
    {700},           // XMP
    {769, 771},      // Windows: gamma and rendering intent
    {18246, 18249},  // Windows: ratings
    {20481, 20999},  // Windows: units and thumbnails
    {32781},         // OPI
    {32931, 32934},  // annotations of scans
    {33432, 33437},  // copyright and exposure
    {33471},         // Olympus
    {33550},         // GeoTIFF: pixel scale
    {33560},         // Olympus
    {33628, 33631},  // MetaMorph
    {33723},         // IPTC
    {33918, 33922},  // GeoTIFF: tie points, and Intergraph's
    {34118, 34119},  // Zeiss electron microscopes
    {34264},         // GeoTIFF: transformation
    {34361, 34362},  // FluoView
    {34377},         // Photoshop
    {34412},         // Zeiss LSM
    {34665},         // EXIF
    {34675},         // ICC profile
    {34680, 34683},  // FEI electron microscopes
    {34735, 34737},  // GeoTIFF: keys
    {34850, 34869},  // GPS and exposure
    {34908, 34911},  // fax reception
    {36864, 37522},  // EXIF's tags, which some writers put beside the image's own
    {37677, 37681},  // text that was recognised in a scan
    {37724},         // Photoshop's layers, which the image shows merged
    {40091, 40095},  // Windows: title and author
    {40960, 42081},  // more of EXIF's tags
    {kGdalMetadata, kGdalNoData},
    {50215, 50218},  // Océ scanners
    {50341},         // PrintIM
    {50674},         // LERC's parameters
    {50838, 50839},  // ImageJ
    {50844},         // GeoTIFF: RPC coefficients
    {50908, 50909},  // GeoTIFF: DGIWG's metadata
    {51123},         // Micro-Manager
    {59932, 59933},  // Windows: padding
    {65325, 65333},  // Nikon microscopes
});

// Such as <Item name="SCALE" sample="0" role="scale">0.0001</Item>.
bool has_item_other_than(std::string_view xml, std::string_view role, double neutral) {
  for (size_t at = 0; (at = xml.find(role, at)) != std::string_view::npos;) {
    at = std::min(xml.find('>', at), xml.size() - 1) + 1;
    double value = neutral;
    std::from_chars(xml.data() + at, xml.data() + xml.size(), value);
    if (value != neutral) return true;
  }
  return false;
}

}  // namespace

// The list leaves out the tags that libtiff itself needs to decode the page.
void refuse_unknown_tags(TIFF* tiff) {
  uint32_t depth = 1;
  TIFFGetField(tiff, TIFFTAG_IMAGEDEPTH, &depth);
  if (depth > 1) throw BadImage("this TIFF is a volume, by ImageDepth. Save each slice as a file.");
  for (int index = 0; index < TIFFGetTagListCount(tiff); ++index) {
    const uint32_t tag = TIFFGetTagListEntry(tiff, index);
    const auto has_it = [&](const Tags& tags) { return tag >= tags.first && tag <= tags.last; };
    if (std::ranges::any_of(kKnownTags, has_it)) continue;
    const TIFFField* const field = TIFFFieldWithTag(tiff, tag);
    const std::string name =
        TIFFFieldIsAnonymous(field) != 0 ? "" : std::string(" (") + TIFFFieldName(field) + ")";
    throw BadImage("this TIFF has the tag " + std::to_string(tag) + name +
                   ", which is not read and may change what its values mean. Export it as a plain "
                   "TIFF or PNG.");
  }
}

// libtiff gives a length with the tags that it does not know, and which those are depends on its
// version.
std::string_view text_tag(TIFF* tiff, uint32_t tag) {
  const TIFFField* const field = TIFFFindField(tiff, tag, TIFF_ANY);
  if (field == nullptr) return {};
  const char* text = nullptr;
  if (TIFFFieldPassCount(field) == 0) return TIFFGetField(tiff, tag, &text) != 0 ? text : "";
  uint32_t length = 0;
  TIFFGetField(tiff, tag, &length, &text);
  const std::string_view all(text, length);
  return all.substr(0, all.find('\0'));
}

void read_gdal_tags(TIFF* tiff, Raster& raster) {
  const std::string_view metadata = text_tag(tiff, kGdalMetadata);
  raster.is_scaled = has_item_other_than(metadata, "role=\"scale\"", 1) ||
                     has_item_other_than(metadata, "role=\"offset\"", 0);
  std::string_view text = text_tag(tiff, kGdalNoData);
  text.remove_prefix(std::min(text.find_first_not_of(" +"), text.size()));
  text = text.substr(0, text.find_last_not_of(" \r\n") + 1);
  if (text.empty()) return;
  double missing = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), missing).ptr !=
      text.data() + text.size())
    damaged("its GDAL_NODATA is no number");
  raster.missing = static_cast<float>(missing);
}

}  // namespace lockstep::data
