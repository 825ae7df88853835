package ferrymq.interop;

import java.util.Arrays;
import java.util.HexFormat;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.function.Function;

/** Converts between Java values and their JSON form, a pair of an AMQP type name and a value. */
final class Pairs {
    private Pairs() {}

    static Object fromPair(Object pair) {
        Object value = ((List<?>) pair).get(1);
        return switch ((String) ((List<?>) pair).get(0)) {
            case "byte" -> ((Number) value).byteValue();
            case "short" -> ((Number) value).shortValue();
            case "int" -> ((Number) value).intValue();
            case "long" -> ((Number) value).longValue();
            case "float" -> ((Number) value).floatValue();
            case "binary" -> HexFormat.of().parseHex((String) value);
            case "list" -> ((List<?>) value).stream().map(Pairs::fromPair).toList();
            case "map" -> mapValues((Map<?, ?>) value, Pairs::fromPair);
            default -> value;
        };
    }

    static List<Object> toPair(Object value) {
        if (value == null) {
            return Arrays.asList("null", null);
        } else if (value instanceof byte[] bytes) {
            return List.of("binary", HexFormat.of().formatHex(bytes));
        } else if (value instanceof List<?> items) {
            return List.of("list", items.stream().map(Pairs::toPair).toList());
        } else if (value instanceof Map<?, ?> entries) {
            return List.of("map", mapValues(entries, Pairs::toPair));
        } else if (value instanceof Integer) {
            return List.of("int", value);
        }
        return List.of(value.getClass().getSimpleName().toLowerCase(Locale.ROOT), value);
    }

    private static Map<Object, Object> mapValues(Map<?, ?> entries, Function<Object, ?> change) {
        var changed = new LinkedHashMap<Object, Object>();
        entries.forEach((key, value) -> changed.put(key, change.apply(value)));
        return changed;
    }
}
