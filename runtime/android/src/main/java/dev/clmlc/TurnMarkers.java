package dev.clmlc;

import java.util.BitSet;
import java.util.Calendar;
import java.util.Collections;
import java.util.GregorianCalendar;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;

/**
 * What a model's chat template writes around messages. The compiler found them, and checked them
 * against the template. A marker that has a date in it has today's.
 */
public final class TurnMarkers {
    private static final String DATE_LETTERS = "aAbBdDFHIjmMRSTyY";

    /** The whole attachment, and the part of it that has these markers. */
    final Fields fields;

    private final Fields own;
    private final String blanks;

    /** A prompt's text, and which of its characters came from messages. */
    static final class Rendering {
        final StringBuilder text = new StringBuilder();
        final BitSet fromMessages = new BitSet();

        private void addMessage(String message) {
            fromMessages.set(text.length(), text.length() + message.length());
            text.append(message);
        }
    }

    TurnMarkers(Fields fields, Fields own) {
        if (own.optional("error") != null) {
            throw new ClmlcException(
                    ClmlcException.Kind.ARTIFACT,
                    "No turn markers were found for this model's chat template. "
                            + own.optional("error")
                            + " Without them, write the prompt yourself and give its ids to a"
                            + " Generator.");
        }
        this.fields = fields;
        this.own = own;
        blanks = fields.required("blanks");
    }

    /** Before the first message if there is no system message. It may hold a default one. */
    public String getStart() {
        return marker("start");
    }

    /** The start if a system message comes first; null if the template takes none. */
    public String getBeforeSystem() {
        return takesSystem() ? marker("before_system") : null;
    }

    /** From the system message to the user's; null if the template takes none. */
    public String getAfterSystem() {
        return takesSystem() ? marker("after_system") : null;
    }

    /**
     * From the last answer to the system message, if the template puts that before the user's last
     * message; otherwise null.
     */
    public String getBeforeLateSystem() {
        return own.optional("before_late_system") == null ? null : marker("before_late_system");
    }

    /** From a user's message to an earlier answer. */
    public String getAfterUser() {
        return marker("after_user");
    }

    /** From an answer to the user's next message. */
    public String getAfterAssistant() {
        return marker("after_assistant");
    }

    /** From the user's last message to where the model goes on. */
    public String getPrompt() {
        return marker("prompt");
    }

    /** Earlier answers lose all up to this text; null if they stay whole. */
    public String getReasoningEnd() {
        return own.optional("reasoning_end");
    }

    /** The ids of the tokens that only the template may write, by their text. */
    public Map<String, Integer> getControlTokens() {
        Map<String, Integer> tokens = new LinkedHashMap<>();
        for (String value : fields.all("control")) {
            int space = value.indexOf(' ');
            if (space < 1 || space == value.length() - 1) throw Fields.damaged();
            tokens.put(value.substring(space + 1), Fields.ids(value.substring(0, space))[0]);
        }
        return Collections.unmodifiableMap(tokens);
    }

    /** Those for enable_thinking=False, which are the same if the template has no such switch. */
    public TurnMarkers withoutThinking() {
        Fields other = fields.under("no_thinking.");
        return other == null ? this : new TurnMarkers(fields, other);
    }

    /**
     * The prompt as text. If you encode that yourself, a message can spell a control token, which
     * {@link Chat} prevents.
     *
     * @param system null for none
     * @param turns the texts of the user and the assistant in turn, from the user's to the user's
     */
    public String render(String system, List<String> turns) {
        return rendering(system, turns).text.toString();
    }

    Rendering rendering(String system, List<String> turns) {
        if (turns.size() % 2 == 0) {
            throw ClmlcException.argument(
                    "The turns must start and end with the user's, so there cannot be "
                            + turns.size()
                            + ".");
        }
        checkSystem(system);
        int host = system == null ? -1 : getBeforeLateSystem() == null ? 0 : turns.size() - 1;
        Rendering prompt = new Rendering();
        for (int i = 0; i < turns.size(); i++) {
            String role = i % 2 == 0 ? "user" : "assistant";
            check(role, turns.get(i));
            if (i == host) {
                prompt.text.append(i == 0 ? getBeforeSystem() : getBeforeLateSystem());
                prompt.addMessage(edited("system", system));
                prompt.text.append(getAfterSystem());
            } else if (i % 2 == 0) {
                prompt.text.append(i == 0 ? getStart() : getAfterAssistant());
            } else {
                prompt.text.append(getAfterUser());
            }
            String place = i == host ? "user_after_system" : i == 0 ? "first_user" : role;
            prompt.addMessage(edited(place, turns.get(i)));
        }
        prompt.text.append(getPrompt());
        return prompt;
    }

    private boolean takesSystem() {
        return own.optional("no_system") == null;
    }

    void checkSystem(String system) {
        if (system == null) return;
        if (!takesSystem()) {
            throw ClmlcException.argument(
                    "This model takes no system message, so put that text into the first message."
                            + " "
                            + own.optional("no_system"));
        }
        check("system", system);
    }

    private void check(String role, String text) {
        String subject = "A message of the " + role;
        if (text == null) throw ClmlcException.argument(subject + " is null.");
        for (int i = 0; i < text.length(); i += Character.charCount(text.codePointAt(i))) {
            if (Character.getType(text.codePointAt(i)) == Character.SURROGATE) {
                throw ClmlcException.argument(
                        subject + " has a lone surrogate, which is no character.");
            }
        }
        String remedy = ", which this model's chat template treats in its own way. Change it.";
        if (isTooBlank(role, text)) throw ClmlcException.argument(subject + " is blank" + remedy);
        for (String phrase : own.all("reserved_" + role)) {
            if (text.contains(phrase)) {
                throw ClmlcException.argument(subject + " has \"" + phrase + "\"" + remedy);
            }
        }
    }

    boolean isTooBlank(String role, String text) {
        return own.all("needs_text").contains(role) && withoutLeading(blanks, text).isEmpty();
    }

    private String edited(String place, String text) {
        text = withoutLeading(own.optional("trim_start." + place), text);
        text = withoutTrailing(own.optional("trim_end." + place), text);
        String end = place.equals("assistant") ? getReasoningEnd() : null;
        if (end == null || !text.contains(end)) return text;
        String rest = text.substring(text.lastIndexOf(end) + end.length());
        return withoutLeading(own.required("after_reasoning"), rest);
    }

    private static String withoutLeading(String characters, String text) {
        if (characters == null) return text;
        int start = 0;
        while (start < text.length() && characters.indexOf(text.charAt(start)) >= 0) start++;
        return text.substring(start);
    }

    private static String withoutTrailing(String characters, String text) {
        if (characters == null) return text;
        int end = text.length();
        while (end > 0 && characters.indexOf(text.charAt(end - 1)) >= 0) end--;
        return text.substring(0, end);
    }

    private String marker(String key) {
        String pattern = own.required(key);
        if (pattern.indexOf('%') < 0) return pattern;
        Calendar now = new GregorianCalendar();
        StringBuilder text = new StringBuilder();
        for (int i = 0; i < pattern.length(); i++) {
            if (pattern.charAt(i) != '%') {
                text.append(pattern.charAt(i));
                continue;
            }
            char letter = ++i < pattern.length() ? pattern.charAt(i) : 0;
            if (letter != '%' && DATE_LETTERS.indexOf(letter) < 0) throw Fields.damaged();
            text.append(letter == '%' ? "%" : String.format(Locale.US, "%t" + letter, now));
        }
        return text.toString();
    }
}
